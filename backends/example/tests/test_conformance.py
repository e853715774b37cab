from trainer_core.conformance import BackendConformance


class TestZeroRedundancy(BackendConformance):
    env = "zero-redundancy"
