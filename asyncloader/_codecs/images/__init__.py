"""Image decoding. `decoder` imports the `images` extra only when it is used."""
