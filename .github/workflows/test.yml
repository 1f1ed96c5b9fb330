name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm
      # The Slurm tests give each node network and mount namespaces of its own.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - run: .ci/packages
      - run: make test
