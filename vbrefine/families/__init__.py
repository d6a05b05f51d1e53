"""The variational families that users select, with their options."""
