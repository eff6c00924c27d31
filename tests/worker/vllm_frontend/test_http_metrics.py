from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from vllm.entrypoints.serve.instrumentator.metrics import attach_router

from kvrelay_worker.vllm_patches.front_end import drop_http_metrics


def test_only_vllms_http_metrics_are_taken_out():
    app = FastAPI()
    app.add_middleware(CORSMiddleware)
    attach_router(app)
    assert len(app.user_middleware) == 2
    drop_http_metrics(app)
    assert [one.cls for one in app.user_middleware] == [CORSMiddleware]
