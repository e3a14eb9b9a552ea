"""What the contracts are made of: descriptors, fields, attributes and signatures."""
