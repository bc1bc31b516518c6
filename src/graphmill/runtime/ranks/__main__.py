from graphmill.runtime.ranks.launch import run_follower

raise SystemExit(run_follower())
