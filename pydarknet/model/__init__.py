"""What Darknet's files say: cfg text, layers, graphs and weights. Reading them needs no torch."""
