"""From a scheduled nest to what one thread does in each of its phases. `phases` is the way in."""
