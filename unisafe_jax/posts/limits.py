"""Size limits of a table and of a post. Export, scoring and the service share them."""

MAX_LINE_CHARACTERS = 1_000_000
# A compressed table may expand to SAFE_EXPANDED_BYTES + MAX_EXPANSION * its compressed size.
SAFE_EXPANDED_BYTES = 100_000_000
MAX_EXPANSION = 200

MAX_CAPTION_CHARACTERS = 20_000
# Cost depends on tokens: four characters are one token in English, and nine in Chinese.
MAX_CAPTION_TOKENS = 5_000
# One context window of CLIP. In a longer caption, benign text can dilute a harmful sentence.
SHORT_CAPTION_TOKENS = 75
# The total length of a caption's segments. They overlap, so it is up to five times the caption's.
MAX_TOTAL_SEGMENT_CHARACTERS = 50_000

# These two limits apply to each image file.
MAX_FILE_BYTES = 100_000_000
MAX_PIXELS = 64_000_000
# A frame is composited over the previous ones, so finding the distinct frames decodes them all.
MAX_POST_PIXELS = 500_000_000
MAX_ANIMATION_FRAMES = 5_000
# Grouping an animation's frames into scenes computes optical flow several times for each.
MAX_GROUPED_FRAMES = 300
# The total of a post's images and distinct frames or scenes, each of which is encoded.
MAX_POST_FRAMES = 20
