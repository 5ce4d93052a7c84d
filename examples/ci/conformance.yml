# Gates mypkg on kvconform. This file belongs in .github/workflows/. Set the repository variable
# KVCONFORM_SOURCE to what pip should install kvconform from, such as git+URL@COMMIT.
name: conformance

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        env:
          KVCONFORM_SOURCE: ${{ vars.KVCONFORM_SOURCE }}
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "${KVCONFORM_SOURCE:?set this repository variable}"
          if [ -f pyproject.toml ]; then pip install .; fi
      - name: Run the suite
        run: kvconform run --impl=mypkg --baseline=kvconform-baseline.json --report=kvconform-report
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('kvconform-report/summary.md') != '' }}
        run: cat kvconform-report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: kvconform-report
          path: kvconform-report
