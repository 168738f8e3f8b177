"""The program that tests a solution inside the sandbox. Its modules are sent there as text, and import only the
standard library and each other.

The solution runs in one process and the tests in another, which alone knows the expected values and the verdict.
"""
