import hashlib


def show(*arrays):
    """Print a digest of NumPy arrays or PyTorch tensors, which must hold finite numbers."""
    import numpy as np

    digest = hashlib.sha256()
    for array in arrays:
        values = array.detach().float().cpu().numpy() if hasattr(array, "detach") else array
        assert np.isfinite(values).all()
        digest.update(np.asarray(values).tobytes())
    print(digest.hexdigest())
