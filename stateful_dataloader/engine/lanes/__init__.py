"""A lane, and all that runs inside one: fetching, collating, snapshots and the user's own objects."""
