"""Ways to hold a model, its gradients and its optimizer across processes, behind one interface."""
