"""A package, so that its tests share one boot of each kernel and the guest ends with the last of them."""
