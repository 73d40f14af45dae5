"""Every private name of torch that the package uses, and every patch that it makes.

Invariant: no other package names anything of torch's that begins with an underscore, so a new
version of torch is checked against this folder and ``engines/csrc`` alone.
"""
