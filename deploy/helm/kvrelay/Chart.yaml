apiVersion: v2
name: kvrelay
description: Serves a language model with prefill and decode on separate vLLM workers
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
