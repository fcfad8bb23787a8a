apiVersion: v2
name: octavo
description: An LLM serving system, with gateways, schedulers, GPU workers and Redis
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
