"""A strict stand-in for CUDA streams and graphs, under which the real engine runs on a CPU.

A graph replays the very calls that it captured, with the same addresses, on scratch memory that
has been spoiled first. A stream runs its work as late as CUDA may: only when it is waited for.
"""

import ctypes
import inspect
from collections import Counter, deque
from functools import wraps
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from fastdt import Policy
from fastdt.engines.cuda import gpu
from support.watch import tensors_in

aten = torch.ops.aten
_NOT_READY, _LAUNCH_FAILED = 600, 719
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided)
_NEED_THE_HOST = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)


def like(real):
    """The stand-in takes only the arguments that the installed PyTorch's own function takes."""

    def decorate(fake):
        @wraps(fake)
        def checked(*arguments, **keywords):
            inspect.signature(real).bind(*arguments, **keywords)
            return fake(*arguments, **keywords)

        return checked

    return decorate


def skip_checks_at_load(monkeypatch):
    """The interpreter is too slow for the steps that they take."""
    for check in ("check_against_reference", "check_beams"):
        monkeypatch.setattr(f"fastdt.engines.cuda.self_check.{check}", id)
    monkeypatch.setattr(Policy, "_warm_up", lambda self: None)


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        assert op.overloadpacket not in _NEED_THE_HOST, f"{op} waits for the GPU"
        return self.handle(op, arguments, keywords or {})

    def handle(self, op, arguments, keywords):
        return op(*arguments, **keywords)


class _Recorder(NoWaiting):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def handle(self, op, arguments, keywords):
        assert op.overloadpacket is not aten.lift_fresh, "a graph cannot copy from pageable memory"
        # Attention has this tag for its dropout, which nothing here uses.
        draws = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op)
        assert not draws, "a graph draws random numbers"
        if op._schema.is_mutable:
            self.nodes.append((str(op), lambda: op(*arguments, **keywords)))
            return keywords.get("out", arguments[0])
        result = op(*arguments, **keywords)
        if op.overloadpacket in _ALLOCATIONS:
            result.zero_()  # the ops that follow run now too, to give their shapes
            junk = torch.nan if result.is_floating_point() else 2**30
            self.nodes.append((None, lambda: result.fill_(junk)))
        elif not op.is_view and op is not aten._unsafe_view.default:

            def replay():
                for old, new in zip(
                    *map(tensors_in, ([result], [op(*arguments, **keywords)])), strict=True
                ):
                    old.copy_(new)

            self.nodes.append((str(op), replay))
        return result


class FakeCuda:
    """Takes the place of `torch.cuda` and of the driver, in the one module that uses them."""

    def __init__(self, monkeypatch):
        self.graphs, self.counts = [], Counter()
        self.run_warm_ups = False  # they take as long as a step, and only compile on a real GPU
        self._stream = self._recording = self._device_selected = None
        self._warm, self._streams = set(), []
        cuda = self

        class Stream:
            @like(torch.cuda.Stream.__new__)
            def __init__(self, device, priority):
                self.queue = deque()
                self.cuda_stream = len(cuda._streams)
                cuda._streams.append(self)

            def __enter__(self):
                assert cuda._stream is None, "PyTorch 2.11 cannot enter a stream twice"
                assert cuda._device_selected, "leaving the stream would open a context on GPU 0"
                cuda._stream = self

            def __exit__(self, *_):
                cuda._stream = None

            def synchronize(self):
                assert cuda._recording is None, "a capture cannot wait"
                cuda.counts["host waits"] += 1
                self.drain()

            def drain(self, until=None):
                while self.queue and (until is None or until in self.queue):
                    self.queue.popleft()()

            def wait_event(self, event):
                if event.stream not in (None, self):
                    event.stream.drain(event.mark)

        class Event:
            stream = None  # until it is first recorded

            @like(torch.cuda.Event.record)
            def record(self, stream):
                self.stream, self.mark = stream, lambda: None
                stream.queue.append(self.mark)

        class Device:
            @like(torch.cuda.device.__init__)
            def __init__(self, device):
                pass

            def __enter__(self):
                cuda._device_selected = True

            def __exit__(self, *_):
                cuda._device_selected = False

        class Graph:
            @like(torch.cuda.CUDAGraph.capture_begin)
            def capture_begin(self, pool, capture_error_mode):
                assert cuda._stream is not None, "the default stream cannot be captured"
                self.nodes = cuda._recording = []
                self.recorder = _Recorder(self.nodes).__enter__()

            def capture_end(self):
                self.recorder.__exit__(None, None, None)
                self.launches = [name for name, _ in self.nodes if name]
                cuda._recording = None
                cuda.graphs.append(self)

            def replay(self):
                assert cuda._stream is not None, "this would run on the caller's stream"
                cuda._replay(self, cuda._stream)

            def raw_cuda_graph_exec(self):
                return 1 + cuda.graphs.index(self)

        self.Stream, self.Event, self.CUDAGraph, self.device = Stream, Event, Graph, Device
        self.graph_pool_handle = object
        self.mem_get_info = like(torch.cuda.mem_get_info)(lambda device: (2**30, 2**31))
        self.memory_reserved = self.memory_allocated = lambda device: 0
        callers = Stream(None, 0)
        self.current_stream = like(torch.cuda.current_stream)(lambda device: callers)

        def unpinned(make):
            return lambda *a, pin_memory=False, **k: make(*a, **k)

        stand_ins = {"cuda": self, "zeros": unpinned(torch.zeros), "empty": unpinned(torch.empty)}
        monkeypatch.setattr(gpu, "torch", SimpleNamespace(**vars(torch) | stand_ins))
        monkeypatch.setattr(gpu, "find_device", lambda name: torch.device("cpu"))
        self.failure, driver = None, self._driver()
        monkeypatch.setattr(gpu, "_load_driver", lambda: driver)
        run = InterpretedFunction.run
        monkeypatch.setattr(InterpretedFunction, "run", lambda *a, **k: self._launch(run, *a, **k))

    def pending(self):
        return sum(len(stream.queue) for stream in self._streams)

    def close(self):
        for stream in self._streams:
            stream.queue.clear()
        if self.failure:
            raise self.failure

    def _replay(self, graph, stream):
        self.counts["replays"] += 1
        stream.queue.extend(node for _, node in graph.nodes)

    def _driver(self):
        """What the extension calls. Each query of a stream runs one node."""
        contexts = []

        def query(stream):
            if queue := self._streams[stream].queue:
                queue.popleft()()
            return _NOT_READY if queue else 0

        def launch(graph, stream):
            assert contexts, "the stream's device is not selected"
            self._replay(self.graphs[graph - 1], self._streams[stream])

        def in_c(function, n_arguments):
            def call(*arguments):
                try:
                    return function(*arguments) or 0
                except BaseException as error:  # which cannot pass through C
                    self.failure = error
                    return _LAUNCH_FAILED

            return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * n_arguments)(call)

        return {
            "cuStreamGetCtx": in_c(lambda stream, context: 0, 2),
            "cuCtxPushCurrent_v2": in_c(contexts.append, 1),
            "cuCtxPopCurrent_v2": in_c(lambda _: contexts.__delitem__(-1), 1),
            "cuGraphLaunch": in_c(launch, 2),
            "cuStreamQuery": in_c(query, 1),
            "cuStreamSynchronize": in_c(lambda stream: self._streams[stream].synchronize(), 1),
        }

    def _launch(self, run, kernel, *arguments, **keywords):
        assert self._stream is not None, "this would run on the caller's stream"
        shapes = kernel, tuple(x.shape for x in tensors_in([*arguments, *keywords.values()]))
        if self._recording is None:
            self._warm.add(shapes)
            if self.run_warm_ups:
                run(kernel, *arguments, **keywords)
        else:
            assert shapes in self._warm, "a kernel cannot be compiled during a capture"
            name = kernel.fn.__name__.strip("_").removesuffix("_kernel")
            self._recording.append((name, lambda: run(kernel, *arguments, **keywords)))
