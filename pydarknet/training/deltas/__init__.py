"""What training pushes back from each kind of head."""
