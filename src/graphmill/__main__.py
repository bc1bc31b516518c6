from graphmill.cli.main import main

raise SystemExit(main())
