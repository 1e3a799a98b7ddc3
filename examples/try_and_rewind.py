"""An agent's loop: checkpoint, try a change, and rewind if the check then fails."""

import sys

from emberbox import Sandbox

# A model would propose these.
CHANGES = ["rm -r /work; killall httpd", "echo 41 > /work/answer", "echo 42 > /work/answer"]
CHECK = 'test "$(wget -qO- localhost:8000/answer)" = 42'

image = sys.argv[1] if sys.argv[1:] else "emberbox.local/busybox"
with Sandbox.create(image=image, memory="128Mi", disk="64Mi") as sandbox:
    sandbox.run("mkdir /work && httpd -p 8000 -h /work", check=True)
    good = sandbox.checkpoint()
    for change in CHANGES:
        sandbox.run(change)
        if sandbox.run(CHECK).exit_code == 0:
            print("kept:", change)
            break
        sandbox.rewind(good)
        print("undone:", change)
    print("its checkpoint is", good)
