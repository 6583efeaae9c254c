"""A worker at another institution. It dials the coordinator, and is in charge of itself."""
