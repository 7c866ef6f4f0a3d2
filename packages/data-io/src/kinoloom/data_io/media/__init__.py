"""Pictures and video: decoding stills, encoding, and copying coded frames."""
