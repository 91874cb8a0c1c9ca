"""A benchmark for each interface in `cases.py`."""

from .cases import INTERFACES


def benchmark(interface):
    cases = INTERFACES[interface]

    class Interface:
        params, param_names, timeout, rounds = (list(cases),), ("case",), 600, 1

        def setup(self, name):
            self.call = cases[name].prepare()
            self.call()  # compiles

        def time_call(self, name):
            self.call()

    return Interface


class FourKernels(benchmark("kernels")): ...


class Ops(benchmark("ops")): ...


class Predict(benchmark("predict")): ...


class HandWrittenLoop(benchmark("loop")): ...


class Float64(benchmark("float64")): ...


class Parts(benchmark("parts")): ...


class MoreParts(benchmark("more parts")): ...


class Projects(benchmark("projects")): ...


class Fit(benchmark("fit")): ...


class ScikitLearn(benchmark("sklearn")): ...


class TorchCompile(benchmark("torch.compile")): ...


class TorchCompileMixed(benchmark("torch.mixed")): ...
