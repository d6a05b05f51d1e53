"""The fit stage, with its EM and minibatch variants."""
