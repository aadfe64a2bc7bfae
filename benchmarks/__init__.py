"""Speed and accuracy of fcs beside R's mice and its Python peers: ``python -m benchmarks``."""
