"""Image decoding. `decoder` and `transforms` import the `images` extra only when they are used."""
