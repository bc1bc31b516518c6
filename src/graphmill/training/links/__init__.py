"""`graphmill train --task link`: retrieve candidates, then rank them."""
