"""The results of Antar et al. (2026) for UniSafe on Hateful Memes dev, over three seeds."""

# These are the sizes of train and dev in the first release, and of train and dev_seen in the later.
HATEFUL_MEMES_TRAIN_SIZE = 8500
HATEFUL_MEMES_DEV_SIZE = 500

# By variant and regime, and then by metric.
PUBLISHED_METRICS = {
    ("image_only", "image"): {
        "accuracy": "0.593 ± 0.008",
        "auroc": "0.6518 ± 0.0003",
        "macro_f1": "0.565 ± 0.010",
    },
    ("text_only", "text"): {
        "accuracy": "0.566 ± 0.003",
        "auroc": "0.6455 ± 0.0002",
        "macro_f1": "0.535 ± 0.006",
    },
    ("late_fusion", "both"): {
        "accuracy": "0.591 ± 0.005",
        "auroc": "0.6853 ± 0.0016",
        "macro_f1": "0.569 ± 0.004",
    },
    ("unisafe", "both"): {
        "accuracy": "0.583 ± 0.003",
        "auroc": "0.6865 ± 0.0026",
        "macro_f1": "0.549 ± 0.002",
    },
    ("unisafe", "image"): {"auroc": "0.6509 ± 0.0063"},
    ("unisafe", "text"): {"auroc": "0.6489 ± 0.0024"},
    ("fallback", "both"): {"auroc": "0.6853"},
    ("fallback", "image"): {"auroc": "0.6518"},
    ("fallback", "text"): {"auroc": "0.6455"},
    ("no_align", "both"): {"auroc": "0.6869 ± 0.0022"},
    ("no_align", "image"): {"auroc": "0.6511 ± 0.0062"},
    ("no_align", "text"): {"auroc": "0.6489 ± 0.0024"},
    ("no_moddrop", "both"): {"auroc": "0.6892 ± 0.0009"},
    ("no_moddrop", "image"): {"auroc": "0.6424 ± 0.0039"},
    ("no_moddrop", "text"): {"auroc": "0.6479 ± 0.0009"},
    ("imputed_fusion", "both"): {"auroc": "0.6840 ± 0.0007"},
    ("imputed_fusion", "image"): {"auroc": "0.6462 ± 0.0006"},
    ("imputed_fusion", "text"): {"auroc": "0.6445 ± 0.0025"},
}
