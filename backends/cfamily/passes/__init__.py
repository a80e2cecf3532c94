"""From what one work-item does to what one thread does. `krn.backends.cfamily.schedule` chooses among these."""
