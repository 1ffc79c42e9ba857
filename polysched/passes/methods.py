"""The steps as methods. Type checkers and editors read `methods.pyi`, which `make steps` writes."""

from polysched.passes.declaration import STEPS
from polysched.passes.method import StepMethod

StepMethods = type("StepMethods", (), {name: StepMethod(name) for name in STEPS})
