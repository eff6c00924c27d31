from collections import Counter

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """A page of metrics."""

    def __init__(self, text):
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def by(self, name, label, **labels):
        """The sums of a series' values with these labels, by another label."""
        sums = Counter()
        for sample in self.samples:
            if sample.name == name and sample.labels.items() >= labels.items():
                sums[sample.labels.get(label)] += sample.value
        return dict(sums)

    def sum(self, name, **labels):
        (total,) = self.by(name, None, **labels).values()
        return total
