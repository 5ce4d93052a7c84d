"""How `llm_args` is read."""

from kvconform.spec.clause import Chapter, Clause

CONFIGURATION = Chapter(
    "Configuration",
    "For an implementation that declares `config`, its parser is held to the golden manifest and "
    "to the rules in [the configuration reference](config.md). `cp_config` is not checked.",
    (
        Clause(
            "CONFIG-1",
            "MUST",
            "config",
            "A field that is left out has the manifest's default.",
            "A changed default changes every deployment that does not name the field.",
        ),
        Clause(
            "CONFIG-2",
            "MUST",
            "config",
            "A value of the manifest's type, within its bounds and allowed values, is accepted "
            "and kept, unless a rule says otherwise.",
            "A file that works on one server should work on the next.",
        ),
        Clause(
            "CONFIG-3",
            "MUST",
            "config",
            "A value of another type, outside the allowed values or beyond a bound that upstream "
            "checks is refused, as is a section without a required field.",
            "A bad value is cheapest to find before the model loads.",
        ),
        Clause(
            "CONFIG-4",
            "SHOULD",
            "config",
            "A value beyond a bound that the manifest marks as added is refused.",
            "Upstream takes a block size of 0, which cannot work.",
        ),
        Clause(
            "CONFIG-5",
            "MUST",
            "config",
            "An unknown key is refused in every section, and so is each key that was renamed or "
            "removed and is no alias.",
            "A key that is ignored leaves its setting at the default, and nobody is told.",
        ),
        Clause(
            "CONFIG-6",
            "MUST",
            "config",
            "The refusal of `kv_cache_config.block_reuse_config.block_reuse_policy` names "
            "`kv_cache_config.block_reuse_config.policy`.",
            "Published recipes still have the old name.",
        ),
        Clause(
            "CONFIG-7",
            "SHOULD",
            "config",
            "The refusal of any other former name gives the present path, and that of a misspelt "
            "key gives the nearest name.",
            "A bare unknown-key error sends the operator to read the source.",
        ),
        Clause(
            "CONFIG-8",
            "MUST",
            "config",
            "Settings that break one of upstream's rules are refused, and those that just keep it "
            "are accepted.",
            "Each such combination would otherwise fail later, or do something else than it says.",
        ),
        Clause(
            "CONFIG-9",
            "MUST",
            "config",
            "Values that follow from others are filled in as upstream does it. "
            "`mamba_state_cache_interval` sets the periodic interval, and `per_conversation` "
            "sets it to 0.",
            "The same file must put the same settings into effect.",
        ),
        Clause(
            "CONFIG-10",
            "MUST",
            "config",
            "There is a warning where upstream gives one: for a deprecated alias, an overridden "
            "value, a plain `dtype` and a batch size above the token budget.",
            "The operator asked for something that will not happen.",
        ),
        Clause(
            "CONFIG-11",
            "SHOULD",
            "config",
            "A warning names each setting that the others leave without effect.",
            "`max_num_turns` under `per_request` keeps no turn, and looks as if it did.",
        ),
    ),
)
