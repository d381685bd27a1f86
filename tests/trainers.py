"""Small trainers that are built from the bundles' configs."""

from monai.bundle import create_workflow

from tests.commands import TINY_SETTINGS, get_config_paths
from tests.search_settings import TINY_SEARCH

#: Settings under which every loss term runs from the first step.
ALL_LOSS_TERMS = {
    "method::unsupervised_start_progress": 0,
    "train::handlers": [],
    "batches::labelled_batch_size": 2,
    "batches::unlabelled_batch_size": 2,
}


def build_trainer(bundle, dataset_directory, **settings):
    small = {
        "camus_search": TINY_SEARCH | {"train::trainer::warmup": 0},
        "camus_retrain": {"grid::size": 64, "network_def::filters": 4, "labelled": 1},
    }.get(bundle, TINY_SETTINGS | {"labelled": 1})
    settings = small | ALL_LOSS_TERMS | settings
    trainer = create_workflow(
        config_file=get_config_paths(bundle), dataset_dir=str(dataset_directory), **settings
    ).trainer
    trainer.set_up()
    return trainer
