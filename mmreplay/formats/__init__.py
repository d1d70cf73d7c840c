"""Other projects' dataset formats. Internal: `mmreplay.import_dataset` and `mmreplay.export` lead here."""

# What `import_dataset` reads, in the order of detection. Each module has `matches(path)`, and the context
# manager `read(path, **options)`, which gives a `Source`. A reader that can save work by it also takes
# `choice`. Listing them imports none.
FORMATS = {
    "minari": "readers.minari",
    "lerobot": "readers.lerobot",
    "rlds": "readers.rlds",
    "dqn-replay": "readers.dqn_replay",
    "diffusion-policy": "readers.diffusion_policy",
    "npz": "own.exported_npz",
    "dreamerv3": "readers.dreamerv3",
    "exorl": "readers.exorl",
    "ogbench": "readers.ogbench",
    "imitation": "readers.imitation",
    "stable-baselines": "readers.stable_baselines",
    "robomimic": "readers.robomimic",
    "aloha": "readers.aloha",
    "maniskill": "readers.maniskill",
    "d4rl": "readers.d4rl",
    "parquet": "tables.parquet",
    "csv": "tables.csv",
}
ALIASES = {"act": "aloha", "d3rlpy": "d4rl", "drqv2": "exorl"}
