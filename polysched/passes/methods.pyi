# `make steps` writes this file from the steps' declarations. Edit those.

from collections.abc import Mapping, Sequence
from typing import Literal, Self

class StepMethods:
    # Steps that change the loops around the statements.
    def adopt(self, /, tree: str) -> Self:
        """Run the statements under `tree`, the text of an isl schedule tree."""

    def assume(
        self, /, loop: str, *, least: int | None = None, most: int | None = None, multiple: int | None = None
    ) -> Self:
        """Require at each call that the extent of `loop` lies from `least` to `most`, and is a `multiple` of a number."""

    def distribute(self, /, loop: str, *, before: Sequence[str] | None = None) -> Self:
        """Repeat `loop`, and the loops perfectly nested in it, around each part of its body."""

    def flatten(self, /, *loops: str, name: str | None = None) -> Self:
        """Replace a rectangular perfect nest by one loop, and its statements by ones over that loop's count."""

    def fuse(self, /, *loops: str) -> Self:
        """Replace loops of one sequence by a single one, which has the name and the place of the first one named."""

    def fuse_rows(self, /, statements: Mapping[str, Sequence[str]], *, rows: int) -> Self:
        """Put `statements` under one loop over rows. Each comes with its loops, of which the first `rows` count rows."""

    def merge(self, /, *loops: str, name: str | None = None) -> Self:
        """Replace perfectly nested loops by one that runs through all of their iterations."""

    def move(self, /, item: str, *, before: str | None = None, after: str | None = None) -> Self:
        """Run `item` just before or just after another. Each is named by a loop or a statement in it."""

    def reorder(self, /, *loops: str) -> Self:
        """Put the named loops in this order, outermost first, in the places that they hold. Other loops stay."""

    def reverse(self, /, loop: str) -> Self:
        """Run the iterations from the last to the first."""

    def shift(
        self,
        /,
        loop: str | Mapping[str, int] | None = None,
        by: int | None = None,
        *,
        statements: Sequence[str] | None = None,
        **by_loop: int,
    ) -> Self:
        """Run the loop's statements, or only the named ones, `by` iterations later."""

    def skew(self, /, loop: str, by: str, factor: int = 1) -> Self:
        """Let `loop` count `loop + factor*by`."""

    def split(
        self,
        /,
        loop: str | Mapping[str, int] | None = None,
        factor: int | None = None,
        *,
        names: Sequence[str] | None = None,
        **by_loop: int,
    ) -> Self:
        """Run `loop` as an outer loop over an inner one of `factor` iterations, counted from its first."""

    def split_tail(
        self, /, loop: str | Mapping[str, int] | None = None, width: int | None = None, **by_loop: int
    ) -> Self:
        """Run `loop` as groups of exactly `width` iterations, with a loop of their own for those before and after."""

    def tile(self, /, loop: str | Mapping[str, int] | None = None, size: int | None = None, **by_loop: int) -> Self:
        """Run nested loops tile by tile. A tile starts at a multiple of its size."""

    def tile_pivots(self, /, loop: str, size: int, lazy: bool = False) -> Self:
        """Run the statements of `loop` `size` pivots at a time: the diagonal block, its panels, and the trailing update."""

    def unroll(self, /, loop: str | Mapping[str, int] | None = None, factor: int | None = None, **by_loop: int) -> Self:
        """Have the loop's body repeated in the kernel: for each iteration, or `factor` times in a shorter loop."""

    # Steps that make new statements or arrays.
    def accumulate(self, /, loop: str) -> Self:
        """Keep the element that the one statement in `loop` updates in a scalar, until the loop ends."""

    def alternate(self, /, loop: str) -> Self:
        """Take the iterations of `loop` in pairs: the first leaves its results in a temporary, and the second reads that."""

    def branch(self, /, loop: str, *, by: str, most: int) -> Self:
        """Run the nest at `loop` only if the extent of the loop `by` is at `most` a number, and else a copy of it."""

    def carry(self, /, loop: str) -> Self:
        """Let the one statement in `loop` take what it wrote last from a scalar, and not from its array."""

    def compact(self, /, loop: str) -> Self:
        """Find the positions of `x[mask]` or `np.nonzero(mask)` in one serial pass, in place of the search at `loop`."""

    def compose(self, /, *statements: str) -> Self:
        """Compute all that `statements` leave behind in one nest, from the arrays as they were before them."""

    def compute_at(self, /, producer: str, at: str) -> Self:
        """Move the statements that write an array, named by itself or by one of them, into the loop `at`."""

    def defer(self, /, loop: str, *statements: str) -> Self:
        """Run `statements` in a loop of their own after `loop`, which notes the running values that they read."""

    def duplicate(self, /, array: str, *readers: str) -> Self:
        """Give the statements `readers` a copy of the temporary `array`, which copies of its statements compute."""

    def elect(self, /, loop: str, *, rounds: int = 1, gather: bool = False, parts: int = 1) -> Self:
        """Find the last of the stores of `loop` to each element, or the first `rounds` of its updates, and make those."""

    def fixed_point(
        self,
        /,
        loop: str,
        *,
        rows: Literal["all", "written", "by_term"] = "all",
        keep: bool = True,
        common: bool = False,
    ) -> Self:
        """Add the terms that `loop` sums through an index as integers, scaled to the largest term of each element."""

    def fuse_folds(self, /, *statements: str, size: int, chunk: int | None = None, rows: int = 1) -> Self:
        """Run the folds `statements` in one pass, `size` columns at a time, and repair sums when what they need moves."""

    def inline(self, /, *producers: str) -> Self:
        """Replace the reads of the named arrays, or of what the named statements write, by the expression written."""

    def locate(self, /, loop: str) -> Self:
        """Let `loop` find only its extreme, and a second loop the iteration that has it."""

    def mirror(self, /, loop: str) -> Self:
        """Run the nest at `loop` only on and above the diagonal, and copy those results to their places below it."""

    def overlap(
        self,
        /,
        *statements: str,
        tile: Sequence[int],
        halo: Sequence[int | Sequence[int]] | None = None,
        ahead: int = 0,
    ) -> Self:
        """Let each tile compute `statements` over its own cells and a halo, in buffers of its own."""

    def pick(self, /, loop: str, array: str, *, axis: int) -> Self:
        """Let the one statement in `loop` get its element of `array` from a fold along an `axis`, with the same bits."""

    def preserve(self, /, array: str, loop: str, *, pivots: bool = False) -> Self:
        """Copy, ahead of `loop`, the elements of `array` that it reads as they were before it, and read those there."""

    def privatize(self, /, *arrays: str) -> Self:
        """Expand temporaries along the loops across which none of their values lives, which frees those loops."""

    def record(self, /, scalar: str, loop: str) -> Self:
        """Let the nests in the body of `loop` read `scalar` from an array that has its value for each iteration."""

    def reindex(self, /, *statements: str) -> Self:
        """Number the instances of `statements` by the subscripts that they touch, and not from the start of each slice."""

    def reverse_reduction(self, /, loop: str) -> Self:
        """Run `loop`, which only folds terms, backwards, and let that be the order which later steps keep."""

    def sieve(self, /, loop: str, length: int) -> Self:
        """Run `loop` once for each part of the arrays that it writes through an index, with the writes to that part."""

    def snapshot(self, /, loop: str) -> Self:
        """Let each iteration of `loop` read the slices that the loop's value picks, its pivots, from before the iteration."""

    def spell_out(self, /, loop: str) -> Self:
        """Replace a short `loop` by a copy of its body for each iteration, with statements and loops of its own."""

    def split_recurrence(self, /, loop: str, size: int, chunks: int, tiles: int) -> Self:
        """Predict the values that `loop` carries into each `size` iterations, so that those can run apart."""

    def split_reduction(
        self,
        /,
        loop: str | Mapping[str, int] | None = None,
        size: int | None = None,
        *,
        in_order: bool = False,
        **by_loop: int,
    ) -> Self:
        """Give each `size` iterations of `loop` an accumulator of their own, and fold those afterwards."""

    def tile_time(
        self,
        /,
        loop: str,
        depth: int,
        *,
        tile: Sequence[int],
        halo: Sequence[int | Sequence[int]] | None = None,
        ahead: int = 0,
    ) -> Self:
        """Run `depth` iterations of the time loop `loop` in each pass over memory, in tiles as `overlap` makes them."""

    def trim(self, /, statement: str) -> Self:
        """Run only those instances of `statement` whose values are read, or are left at the end."""

    def unflatten(
        self, /, loop: str | Mapping[str, int] | None = None, factor: int | None = None, **by_loop: int
    ) -> Self:
        """Replace `loop` by an outer loop over an inner one of `factor` iterations, each with an iterator of its own."""

    def widen(self, /, loop: str) -> Self:
        """Keep each sum of floats that `loop` takes in an accumulator of twice the precision, and round it once."""

    def write_out(self, /, loop: str) -> Self:
        """Replace `loop`, and the statement before it that starts its element, by one statement."""

    # Steps that put loops and arrays onto the hardware.
    def atomic(self, /, loop: str, *arrays: str) -> Self:
        """Make the writes of `loop` to `arrays` atomic: by default, to those that it writes through an index."""

    def bind(self, /, loop: str | Mapping[str, str] | None = None, axis: str | None = None, **by_loop: str) -> Self:
        """Give each iteration of a loop to a block or a thread along an axis, such as "block.x" or "thread.y"."""

    def map_elementwise(
        self,
        /,
        *,
        block: int | Sequence[int],
        thread: int | Sequence[int],
        step: int | Sequence[int],
        loop: str | None = None,
    ) -> Self:
        """Inline producers, then cut each spatial axis into blocks, virtual threads, threads and steps."""

    def map_rows(
        self,
        /,
        *rows: str,
        block: Sequence[int],
        thread: Sequence[int],
        step: Sequence[int],
        fast: str = "columns",
        align: str | None = None,
        columns: Mapping[str, int] | None = None,
    ) -> Self:
        """Give each row to a team of threads, which share out every innermost loop under it: the row's columns."""

    def map_threads(self, /, *loops: str, x: int = 1, y: int = 1, virtual: int = 1, step: int = 1) -> Self:
        """Share each of `loops` out among `x` by `y` threads of a block, in as many passes as it needs."""

    def map_tiles(self, /, *tiles: str, step: Sequence[int], unroll: int = 1) -> Self:
        """Bind the nested loops `tiles` to blocks, and give each thread `step` neighbouring positions of every part."""

    def map_warps(
        self, /, *loops: str, block: Sequence[int], warp: Sequence[int], lane: Sequence[int], step: Sequence[int]
    ) -> Self:
        """Give a block a tile of the last two `loops`, each warp a part of that, and each thread a part of the warp's."""

    def mark_scalars(self, /, *, coincident: bool = False) -> Self:
        """Put an empty permutable band and a `Kernel` mark over loop-free statements."""

    def pack(self, /, loop: str) -> Self:
        """Let each iteration of `loop` first lay out its operands in panels, in the order in which threads will read them."""

    def pipeline(self, /, loop: str, *, blocks: int = 1) -> Self:
        """Give what `loop` fills in shared memory two buffers, and fill one while the other is read."""

    def reduce(self, /, loop: str) -> Self:
        """Let the terms that `loop` folds into its accumulators be combined in any order."""

    def share_bins(self, /, array: str, *, at: str, bins: int, copies: int = 1) -> Self:
        """Let each iteration of the block loop `at` update bins in shared memory, and fold those into `array` at its end."""

    def stage(
        self, /, *arrays: str, scope: Literal["global", "shared", "warp", "register"], at: str | None = None
    ) -> Self:
        """Let each iteration of `at`, or the whole program, work on copies of what it touches of `arrays`."""

    def tensorize(
        self,
        /,
        rows: str,
        columns: str | Sequence[str],
        terms: str | Sequence[str],
        *,
        warps: Sequence[int] | None = None,
        depth: int | None = None,
        stages: int | None = None,
        instruction: str = "mma",
        blocks: int | None = None,
    ) -> Self:
        """Give each sum of a tile to the thread whose register holds it in a matrix instruction, and mark the summations."""

    def vectorize(
        self, /, loop: str | Mapping[str, int] | None = None, width: int | None = None, **by_loop: int
    ) -> Self:
        """Run `loop` a vector at a time: all the loads, the arithmetic lane by lane, then the stores."""

    # Steps that keep one copy of repeated code.
    def extract(self, /, *starts: str) -> Self:
        """Cut the program ahead of the outermost nests of the statements `starts`, into calls of routines."""

    def roll(self, /, nests: Mapping[str, int]) -> Self:
        """Replace copies of some nests by a loop around each nest, and stack the copies' temporaries."""

    def within(
        self, /, routine: int, step: str, args: Sequence[object] = (), options: Mapping[str, object] | None = None
    ) -> Self:
        """Take the `step` of that name in a routine that `extract` has made, and so in all of its calls."""
