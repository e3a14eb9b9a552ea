"""Programs: many ops as one primitive. Their model, the functions that write them, and the passes that plan them."""
