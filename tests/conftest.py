import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(params=["compiled", "torch"])
def backend(request):
    return request.param
