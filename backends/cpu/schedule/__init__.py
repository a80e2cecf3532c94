"""IR to IR: what one work-item does becomes what one thread does."""
