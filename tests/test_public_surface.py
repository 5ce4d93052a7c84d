"""A name that has been released stays. Add to these lists, and never take from them."""

from importlib import import_module

import pytest

PUBLIC = {
    "kvconform": """
        LoadError load_implementation
    """,
    "kvconform.protocol": """
        Admission Announcing Capability Clocked ClosingConversations Connector Copy Counting
        Declaration
        DeviceError Finished Group Implementation Layer Layout Manager Media Notice OwningTensors
        Parsed Parsing Pool Probing Quirk Reason Removed Request Reservation Resetting Reverting
        Scope Setup Speculating Stats Stored Suspending TableUpdate Tables Timed Timing Traits
        TimedWithSlots
        Usage Entries Transferring Forking SpeculatingOnTrees Updating
        CachedPage Listing ReadingTiers TRTLLM_QUIRKS UnsupportedSetupError RetentionRange
    """,
    "kvconform.testing": """
        Advisory Case Sim cases check story
    """,
    "kvref": """
        CommittedBlockRecord Compressed ConnectorError Copy DuplicateRequestError FullAttention
        InvalidRequestError InvalidSetupError KVCacheError KVCacheManager Layer LlmArgs Media
        Notice Recurrent Removed RequestTooLongError ReuseScope SlidingWindow SlotCopy Stats Step
        PlainManager RetentionRange StepArrays
        Stored UncachedWindow UnknownRequestError Usage
    """,
    "kvref.config": """
        UPSTREAM_VERSION BlockReuseConfig ConfigWarning CpConfig KvCacheConfig
        KvCacheConnectorConfig KvEventsConfig KvPoolRebalanceConfig LlmArgs MambaStateConfig
        MooncakeStoreConfig Problem parse problems
    """,
    "kvref.connectors": """
        KvCacheConnectorScheduler KvCacheConnectorWorker KvCacheLayout RequestData RequestInfo
        SchedulerOutput Tables
    """,
    "kvref.connectors.folder": """
        FolderScheduler FolderWorker folder_config
    """,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_module_has_exactly_its_public_names(name):
    module = import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [public for public in module.__all__ if not hasattr(module, public)] == []
