"""The one batching loop: rows in chunks that fit, on the model's device."""

import copy
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, cached_property
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from torchstress.core.checks import as_count
from torchstress.core.errors import InputError, ResourceError, TorchstressError
from torchstress.runtime import compat
from torchstress.runtime.adapters.binary import Binary, has_one_output, kind_of_output
from torchstress.runtime.adapters.detector import DetectorCall
from torchstress.runtime.adapters.failures import batch_size_error, first_call_error
from torchstress.runtime.adapters.find_modules import networks
from torchstress.runtime.adapters.fixed_batch import for_any_batch
from torchstress.runtime.adapters.normalization import Normalization
from torchstress.runtime.adapters.outputs import unwrap_output as unwrap_output
from torchstress.runtime.device import chunk_plan, memory
from torchstress.runtime.device.graphs import NOTE, Graphs
from torchstress.runtime.device.memory import is_out_of_memory
from torchstress.runtime.isolation import evaluating, private_rng, tensors_kept, uncompiled
from torchstress.runtime.meter import Passes as Passes
from torchstress.runtime.meter import before_call
from torchstress.runtime.placement import CPU, choose_device, model_device, placed
from torchstress.runtime.recurrent import gradient_context
from torchstress.tasks.base import Task
from torchstress.tasks.classification import Classification
from torchstress.tasks.detection.task import Detection

Model = Callable[[Tensor], Any]
Chunk = TypeVar("Chunk", bound=Tensor | tuple[Tensor, ...])

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_GRADIENT_MENDS = {
    "Inference tensors cannot be saved": "Its weights were made under inference_mode: build or load it outside.",
    "cudnn RNN backward": "Its recurrent layers are hidden, and need care in eval mode: make them submodules.",
    "backward through the graph a second time": "It keeps state between calls: reset that at the start of forward().",
    "use_reentrant=True": "It uses reentrant activation checkpointing: call checkpoint with use_reentrant=False.",
}


def _explain(error: Exception) -> None:
    if mend := next((mend for sign, mend in _GRADIENT_MENDS.items() if sign in str(error)), None):
        raise InputError(f"The model's gradient in its input cannot be taken. {mend}") from error


def _written_unseen(given: Tensor, x: Tensor) -> bool:
    """Writes through NumPy or `.data` leave the version alone. Off the CPU, looking would synchronise."""
    return x.is_cpu and not torch.equal(given, x.to(given.dtype))


def unwrap_model(model: Any) -> Any:
    """The model without DistributedDataParallel, which talks to other ranks, or DataParallel, which cannot move.

    A wrapper with hooks or a forward pass of its own keeps them, and loses only the spreading over devices.
    """
    wrapper = compat.original(model)
    kind: Any = type(wrapper)
    base: Any = next((base for base in _PARALLEL if isinstance(wrapper, base)), None)
    if base is None:
        return model
    is_plain = kind.forward is base.forward and kind.__call__ is base.__call__ and "forward" not in vars(wrapper)
    if is_plain and not compat.hooks(wrapper):
        return wrapper.module
    twin: Any = object.__new__(_on_one_device(kind, base))
    vars(twin).update(vars(wrapper))
    return twin


@cache
def _on_one_device(kind: type, base: type) -> type:
    """`kind`, whose `super().forward` calls the wrapped module directly."""

    def forward(self: Any, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    direct = type(base.__name__, (base,), {"forward": forward})
    return direct if kind is base else type(kind.__name__, (kind, direct), {})


class Engine:
    """Calls a model in chunks, counts passes and halves the chunk when memory runs out.

    Use it as a context. Inside, the model is on `device` and in eval mode; afterwards all is as it was.

    Args:
        model: A module or function from inputs `[B, ...]` to outputs `[B, ...]`.
        device: Where to run: "auto" is a GPU if there is one and the model can be moved. By default the model stays
            where it is.
        default_device: Where a model runs that has no weights to tell by.
        batch_size: Samples per model call. By default as many as fit.
        seed: Seeds the global generators inside the context.
        cuda_graph: Whether searches replay the model's passes on small batches as CUDA graphs.
    """

    def __init__(
        self,
        model: Model,
        *,
        device: str | torch.device | None = None,
        default_device: torch.device = CPU,
        batch_size: int | None = None,
        seed: int = 0,
        cuda_graph: bool = False,
    ) -> None:
        model = for_any_batch(model)
        if not callable(model):
            raise InputError(
                f"The model is a {type(model).__name__}, which cannot be called. Pass an nn.Module or a function; "
                "a state dict must first be loaded into its architecture."
            )
        self.model = unwrap_model(model)
        self._moves = device is not None
        weights = compat.parameters(self.model) if isinstance(self.model, nn.Module) else []
        home = weights[0].device if weights else model_device(model) or default_device
        self.device = choose_device(device, model, data=default_device) if self._moves else home
        self.dtype = next((weight.dtype for weight in weights if weight.is_floating_point()), None)
        self.batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
        self.seed = as_count(seed, "seed", 0)
        self.passes = Passes()
        self.normalization: Normalization | None = None
        self._may_have_one_output = False
        self._detector: DetectorCall | None = None
        self.inner_bounds: tuple[float, float] | None = None
        """For a model that clamps its input: how far inside the bounds a search must take its gradients."""
        self.is_repeatable = False
        """Whether the model checks have found that a sample's outputs follow from that sample alone."""
        self.shares_passes = False
        """Whether they have also found that recording a graph changes no bit of the outputs."""
        self._graph: tuple[Tensor, Tensor, Tensor] | None = None
        self.layout = torch.contiguous_format
        """The memory layout in which a sweep sends its images. The model checks choose it."""
        self.notes: dict[str, str] = {}
        """How the work was done, for the provenance."""
        self.cuda_graph, self._graphs, self._replays = bool(cuda_graph), Graphs(self.notes), False
        self._wrappers: tuple[Hashable, ...] = ()
        self._capacity = memory.capacity(self.device) if batch_size is None else None
        self._measures = self._capacity is not None or (batch_size is None and memory.is_large(weights))
        self._known = memory.known(self.model, self.device, self.dtype)
        self.chunk_limits = self._known.limits
        """Samples per chunk after memory ran out, by their size and whether they need gradients."""
        self.search_share = 1.0
        """The fraction of its usual memory that a search takes. It falls when memory runs out."""
        # Taken over from `_known` only where this engine would measure, so a first run is chunked like a second.
        self._footprints: dict[int, memory.Footprint | None] = {}
        self._measured: list[int] = []
        self._writes_input: bool | None = None
        self._last_batch = 0
        self._stack = ExitStack()

    def expect(self, task: Task, normalization: Normalization | None = None) -> Self:
        """Say what the model is for.

        Args:
            task: What the outputs mean. For classification, one output is then read as two classes.
            normalization: Applied to pixels before each call of the model.

        Returns:
            This engine.
        """
        self._may_have_one_output, self.normalization = isinstance(task, Classification), normalization
        self._detector = DetectorCall.of(self.model, task.max_detections) if isinstance(task, Detection) else None
        return self

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._moves:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(placed(self.model, self.device))
            stack.enter_context(evaluating(self.networks, self.device, self.seed))
            stack.callback(self._graphs.clear)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._graph = None
        self._stack.close()

    @cached_property
    def networks(self) -> list[nn.Module]:
        """The modules behind the model. Searched for once: an attacked environment enters its engine on every step."""
        return networks(self.model)

    @cached_property
    def modules(self) -> list[nn.Module]:
        """All modules of the `networks`."""
        return [module for network in self.networks for module in compat.modules(network)]

    @cached_property
    def _for_gradients(self) -> Callable[[], AbstractContextManager[object]]:
        return gradient_context(self.modules)

    @property
    def precision(self) -> str:
        """The name of the weights' dtype, such as "float32"."""
        return str(self.dtype or torch.float32).removeprefix("torch.")

    def _dtype_for(self, x: Tensor) -> torch.dtype:
        return self.dtype if self.dtype is not None and x.is_floating_point() else x.dtype

    def _forward(self, x: Tensor) -> Any:
        with self._for_gradients() if x.requires_grad else nullcontext():
            return self.model(x) if self._detector is None else self._detector(self.model, x)

    def __call__(self, x: Tensor) -> Tensor:
        """Make one forward pass, not chunked, in the model's own dtype.

        Args:
            x: Inputs `[B, ...]`.

        Returns:
            The outputs `[B, ...]`. Half precision becomes float32.
        """
        output = self._call(x)
        if self._may_have_one_output and len(x):
            if has_one_output(output):
                self.model = Binary(self.model, kind_of_output(self._call, x))
                output = self._call(x)
            self._may_have_one_output = False
        return output

    def _call(self, x: Tensor) -> Tensor:
        before_call(self.passes)
        x = x if self.normalization is None else self.normalization(x)
        self.measure(x)
        # Some models normalise their input in place. They get a copy, as does any model at first.
        given = x.to(self._dtype_for(x), copy=self._writes_input is not False)
        try:
            if self._replays and len(x) <= 2 * self.call_rows(x.shape[1:].numel()):
                output = self._graphs.call(self._wrappers, lambda rows: unwrap_output(self._forward(rows)), given)
            else:
                output = unwrap_output(self._forward(given))
        except Exception as error:
            _explain(error)
            if is_out_of_memory(error) or isinstance(error, TorchstressError):
                raise
            if not self._last_batch:
                raise first_call_error(self.model, x, error) from error
            if refusal := batch_size_error(self.model, given, self._last_batch, error):
                raise refusal from error
            raise
        self._last_batch = count = x.shape[0]
        if self._writes_input is None:
            self._writes_input = given.is_inference() or compat.was_written(given) or _written_unseen(given, x)
        if output.ndim == 0 or output.shape[0] != count:
            if count != 1:
                raise InputError(
                    f"The model returned shape {list(output.shape)} for {count} samples. Return one output per sample."
                )
            output = output[None]  # the model squeezed away a batch of one
        self.passes.forward += count
        if output.device != x.device:  # a model that is split over cards ends on its last one
            output = output.to(x.device)
        return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output

    def measure(self, x: Tensor) -> None:
        """Learn the bytes that a sample takes: on a GPU, and for a large model on a CPU too.

        A model is measured once for each size of sample. That counts as no pass, and does not wait for the device.

        Args:
            x: Inputs `[B, ...]`.
        """
        if not self._measures or (elements := x.shape[1:].numel()) in self._footprints or not len(x):
            return
        if self._capacity is None and memory.rows_in_cache(None, elements, grad=False) <= 2:
            return  # no footprint would make the chunk smaller
        # Images come in hundreds of sizes. A smaller one is taken to need as much, since many models resize it.
        if x.ndim == 4 and (near := next((size for size in self._measured if size / 4 < elements < 2 * size), 0)):
            self._footprints[elements] = memory.scaled(self._footprints[near], max(1.0, elements / near))
            return
        self._measured.append(elements)
        if elements not in self._known.footprints:
            row = x[:1].to(self.device, self._dtype_for(x))
            modules = [module for network in self.networks for module in network.modules()]
            with private_rng(self.device, self.seed), uncompiled(), tensors_kept(modules):
                self._known.footprints[elements] = memory.measure(self._forward, row)
        self._footprints[elements] = self._known.footprints[elements]

    def with_model(self, model: Model, name: Hashable = None) -> Self:
        """Make an engine for a wrapper of this one's model.

        Args:
            model: The wrapper.
            name: Wrappers of one name do the same, and share their CUDA graphs. By default the wrapper itself.

        Returns:
            An engine that shares this one's pass counts.
        """
        self._graph = None
        twin = copy.copy(self)
        twin.model, twin._wrappers = model, (*self._wrappers, model if name is None else name)
        return twin

    def for_steps(self) -> Self:
        """Make the engine for a search's steps. All else, the checks and the verdicts, sees the model as given.

        Returns:
            This engine, or with `cuda_graph` one that replays graphs and shares this one's pass counts.
        """
        self.notes.setdefault(NOTE, "eager")
        if not self.cuda_graph:
            return self
        twin = copy.copy(self)
        twin._replays = True
        return twin

    def chunk_rows(self, row_elements: int, *, grad: bool = False) -> int:
        """Choose the chunk size. It follows from sizes alone, never from timing, so that runs repeat exactly.

        Args:
            row_elements: The number of input values in one sample.
            grad: Whether the chunks need a backward pass.

        Returns:
            Samples per chunk.
        """
        if self.batch_size is not None:
            rows = self.batch_size
        elif self._capacity is not None:
            rows = memory.rows_on_card(self._capacity, self._footprints.get(row_elements), row_elements, grad=grad)
        else:
            rows = memory.rows_in_cache(self._footprints.get(row_elements), row_elements, grad=grad)
        rows = max(1, min(rows, self.chunk_limits.get((row_elements, grad), rows)))
        return chunk_plan.planned(row_elements, grad, rows)

    def call_rows(self, row_elements: int) -> int:
        """Weigh a call of the model against its rows, from sizes alone.

        Args:
            row_elements: The number of input values in one sample.

        Returns:
            How many rows with gradients take a card about as long as launching one pass takes the host.
        """
        return memory.rows_per_call(self._footprints.get(row_elements), row_elements)

    def map(self, n_rows: int, compute: Callable[[slice], Chunk], row_elements: int, *, grad: bool = False) -> Chunk:
        """Compute in chunks that fit in memory.

        Args:
            n_rows: The number of samples.
            compute: Takes a slice of `range(n_rows)` and builds those samples itself, so only one chunk exists at a
                time. It may be called again for the same samples after running out of memory, so it must not write to
                shared state.
            row_elements: The number of input values in one sample.
            grad: Whether the chunks need a backward pass.

        Returns:
            What `compute` returned, concatenated along the first axis.
        """
        chunks: list[Any] = []
        start = 0
        while start < n_rows or not chunks:
            size = min(self.chunk_rows(row_elements, grad=grad), n_rows - start)
            try:
                chunk = memory.if_it_fits(compute, slice(start, start + size), self.device)
            except ResourceError:
                self.chunk_limits.pop((row_elements, grad), None)  # a later run may find the memory free
                raise
            if chunk is None:
                self.chunk_limits[row_elements, grad] = size // 2
                chunk_plan.cut(row_elements, grad, size // 2)
            else:
                chunks.append(chunk)
                start += size
        if len(chunks) == 1:
            return cast(Chunk, chunks[0])
        if isinstance(chunks[0], Tensor):
            return cast(Chunk, torch.cat(chunks))
        return cast(Chunk, tuple(torch.cat(pieces) for pieces in zip(*chunks, strict=True)))

    def outputs(self, x: Tensor, *, before_gradient: bool = False) -> Tensor:
        """Call the model on any number of samples, in chunks.

        Args:
            x: Inputs `[B, ...]`.
            before_gradient: The next `gradient` is likely to be at this very tensor, and may then use the same pass.

        Returns:
            The outputs `[B, ...]`.
        """
        self.measure(x)
        elements, self._graph = x.shape[1:].numel(), None
        if before_gradient and self.shares_passes and len(x) <= self.chunk_rows(elements, grad=True):

            def recorded(rows: slice) -> Tensor:
                point, outputs = self._recorded(x, rows)
                self._graph = (x, point, outputs) if len(point) == len(x) else None
                return outputs.detach().clone()

            return self.map(len(x), recorded, elements, grad=True)
        return self.map(len(x), lambda rows: self(x[rows].to(self.device)), elements)

    def _recorded(self, x: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """Those rows as the leaf of a graph, and its outputs."""
        graph, self._graph = self._graph, None
        if graph is not None and graph[0] is x and rows.stop - rows.start == len(x):
            return graph[1:]
        del graph
        with torch.enable_grad():
            point = (x[rows].clone() if x.is_inference() else x[rows].detach()).requires_grad_()
            return point, self(point)

    def gradient(self, x: Tensor, objective: Callable[[Tensor, slice], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """Take the gradient of an objective in the input, in chunks.

        Args:
            x: Inputs `[B, ...]`.
            objective: Takes a chunk's outputs and its slice of `x`, and returns `(value [B], *extras)`.

        Returns:
            `(gradient, value, *extras)`, all detached.
        """

        def compute(rows: slice) -> tuple[Tensor, ...]:
            point, outputs = self._recorded(x, rows)
            with torch.enable_grad():
                value, *extras = objective(outputs, rows)
                del outputs
                gradient = self.backward(value, point)
            return gradient, value.detach(), *(extra.detach() for extra in extras)

        self.measure(x)
        return self.map(len(x), compute, x.shape[1:].numel(), grad=True)

    def backward(self, value: Tensor, point: Tensor) -> Tensor:
        """Make one backward pass. No `.grad` is written.

        Args:
            value: One number `[B]` per sample.
            point: The inputs `[B, ...]` from which it was computed.

        Returns:
            The gradient `[B, ...]`.
        """
        try:
            gradient = torch.autograd.grad(value.sum(), point, allow_unused=True)[0] if value.requires_grad else None
        except RuntimeError as error:
            _explain(error)
            raise
        if gradient is None:
            raise NoGradientError(
                "The model's output has no gradient in its input: something in it detaches the graph (detach, "
                "no_grad, NumPy or an integer cast). Remove that step or wrap it in torchstress.attacks.BPDA."
            )
        self.passes.backward += len(point)
        return gradient


class NoGradientError(InputError):
    """The autograd graph does not reach the model's input."""
