"""Records, readers, tokenizers and tree packing, without JAX."""
