"""The rules of a sandbox's deadline. They are pure: the caller brings the object and the time.

Only the operator sets a deadline, in `status.expiresAt`. Everyone else asks for a change with an annotation.

    annotations   their names and values, and which values the operator has yet to apply
    requests      what `timeout`, `refresh` and `resume` write         (run by the gateway)
    renewal       what use of a sandbox writes, and when               (run by the gateway)
    expiry        the deadline, given the spec and those annotations   (run by the operator)

A deadline is either chosen or a default. Use renews a default, so that it never ends work. A chosen deadline
holds even during use, unless the sandbox has `autoResume`.
"""

DEFAULT_SECONDS = 300
"""What the clients and `autoResume` give a sandbox when nobody has named a duration."""
RENEWALS_PER_DURATION = 3
"""So that one renewal can fail, and the next is still in time."""
LONGEST_CHECK_SECONDS = 20
"""Between two checks of a deadline that is being renewed: an administrator can shorten it at any time."""
