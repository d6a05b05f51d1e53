"""What a stage runs in and returns: its context, checkpoint, budget and progress display."""
