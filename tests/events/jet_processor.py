"""A coffea processor in a separate module, so that worker processes can import it."""

import awkward as ak
import hist
from coffea import processor

import hepunfold as hu

PT_EDGES = [20, 40, 80, 400]
ETA_EDGES = [0, 1.3, 2.5]
SCALE_BY_VARIATION = {"nominal": 1, "jesUp": 1.05, "jesDown": 0.95}


def create_axes(level):
    return [
        hist.axis.Variable(PT_EDGES, name=f"pt_{level}"),
        hist.axis.Variable(ETA_EDGES, name=f"eta_{level}"),
    ]


def create_empty_response():
    return hu.Response.empty(create_axes("reco"), create_axes("gen"))


class JetProcessor(processor.ProcessorABC):
    def process(self, events):
        jets, gen_jets, weight = events.Jet, events.GenJet, events.genWeight

        response = create_empty_response()
        for variation, scale in SCALE_BY_VARIATION.items():
            response.fill(
                (jets.pt * scale, abs(jets.eta)),
                (gen_jets.pt, abs(gen_jets.eta)),
                weight,
                match=jets.genJetIdx,
                variation=None if variation == "nominal" else variation,
            )

        # The same nominal response, from arrays that are aligned without match=.
        matched = jets.matched_gen
        is_match = ak.local_index(gen_jets)[:, :, None] == jets.genJetIdx[:, None]
        missed = gen_jets[~ak.any(is_match, axis=2)]
        aligned_response = create_empty_response()
        aligned_response.fill((jets.pt, abs(jets.eta)), (matched.pt, abs(matched.eta)), weight)
        aligned_response.fill(None, (missed.pt, abs(missed.eta)), weight)

        data = hu.Spectrum(create_axes("reco"), replicas=20)
        data.fill((jets.pt, abs(jets.eta)), weight, event=(events.run, events.event))
        outputs = {"response": response, "aligned_response": aligned_response, "data": data}
        return {events.metadata["dataset"]: outputs}
