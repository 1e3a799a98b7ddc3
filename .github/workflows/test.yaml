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
        with: {persist-credentials: false}
      # As root, for the tests that make network namespaces.
      - run: sudo env "PATH=$PATH" make ${{ matrix.target }}
