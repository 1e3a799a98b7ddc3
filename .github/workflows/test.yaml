name: test
on:
  push: {branches: [main]}
  pull_request:
permissions: {contents: read}
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix: {target: [test, test-kind]}
    steps:
      - uses: actions/checkout@v4
        # With the history, from which the tests build earlier releases.
        with: {persist-credentials: false, fetch-depth: 0}
      # As root, for the tests that make network namespaces.
      - run: sudo env "PATH=$PATH" make ${{ matrix.target }}
