"""E2B's two packages, unchanged. First run: eval "$(emberbox env)" """

import base64
from pathlib import Path

import e2b
import e2b_code_interpreter

with e2b.Sandbox.create() as sandbox:
    sandbox.files.write("hello.js", "console.log(6 * 7)")
    # On a busy emulated node, Node.js can take more than E2B's default of 60 s to start.
    print(sandbox.commands.run("whoami; pwd; sudo whoami; node hello.js", timeout=240).stdout)

with e2b_code_interpreter.Sandbox.create() as notebook:
    notebook.run_code("import matplotlib.pyplot as plt; squares = [n * n for n in range(9)]")
    print(notebook.run_code("sum(squares)").text)
    (plot,) = notebook.run_code("plt.plot(squares); plt.show()").results
    Path("squares.png").write_bytes(base64.b64decode(plot.png))
