"""What a worker does for a request that would move to it, with stand-ins for its engine."""

from unittest.mock import AsyncMock, Mock

import pytest

from kvrelay_worker.vllm_frontend.arrival import NoRoom, PromptArrival


@pytest.mark.parametrize(("has_copy", "has_room"), [(True, False), (False, True), (False, False)])
async def test_worker_says_that_it_is_ready_only_if_the_kv_has_room(has_copy, has_room):
    own, request, prompt = Mock(), Mock(stand_by=AsyncMock()), Mock()
    own.free_room.claim = AsyncMock(return_value=has_room)
    prompt.stream = Mock(resume=list, is_finished=lambda: False, handoff=lambda: None)
    kv = Mock(borrow=AsyncMock(return_value=has_copy))
    outputs = PromptArrival(own, Mock(), request, prompt, kv).resume()
    with pytest.raises(StopAsyncIteration if has_copy or has_room else NoRoom):
        await anext(outputs)
    assert request.stand_by.called == (has_copy or has_room)
