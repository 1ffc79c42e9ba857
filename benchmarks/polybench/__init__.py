"""The 30 kernels of PolyBench, written from their mathematics as plain Python. Each also runs without polysched."""

from benchmarks.polybench import blas, medley, products, solvers, statistics, stencils
from benchmarks.polybench.problem import Problem

PROBLEMS: dict[str, Problem] = {
    problem.name: problem
    for group in (statistics, blas, products, solvers, medley, stencils)
    for problem in group.PROBLEMS
}
