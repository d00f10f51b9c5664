"""What the methods are assembled from: settings, losses, optimisers and fused kernels."""
