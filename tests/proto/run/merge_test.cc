#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/run/run.h"
#include "tests/proto/trace_testing.h"

namespace nanhound {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr char kReceived[] =
    "finding { id: 9 kind: KIND_BAD_INPUT received: true step: 5 "
    "damage { type: PARAMETER step: 5 name: 'w' } }";

class MergeTest : public FolderTest {
 protected:
  void Add(int rank, std::vector<std::string> records,
           const std::string& host = "a") {
    records.insert(records.begin(),
                   absl::StrCat("header { host: '", host, "' rank: ", rank,
                                " pid: ", paths_.size(), " }"));
    paths_.push_back(Path(absl::StrCat(paths_.size())));
    WriteTrace(paths_.back(), records);
  }

  // The ids of the merged findings.
  std::vector<int> Merge() {
    run_ = OpenRun(paths_).value();
    std::vector<int> ids;
    for (const RunFinding& found : run_.findings) {
      ids.push_back(found.finding.id());
    }
    return ids;
  }

  const RunFinding& first() const { return run_.findings.at(0); }

  std::vector<std::string> paths_;
  nanhound::Run run_;
};

TEST_F(MergeTest, ListsIncidentsFirstThenByStepThenByTime) {
  Add(0, {"finding { id: 4 severity: WARNING step: 0 }",
          "finding { id: 3 kind: KIND_NAN step: 2 time_ns: 1 }",
          "finding { id: 2 kind: KIND_NAN step: 1 time_ns: 9 }"});
  Add(1, {"finding { id: 1 kind: KIND_INF step: 1 time_ns: 8 }",
          "finding { id: 5 severity: SENT }"});
  EXPECT_THAT(Merge(), ElementsAre(1, 2, 3, 4));
}

TEST_F(MergeTest, ListsAFaultBeforeTheErrorsOfOtherRanks) {
  Add(0, {"finding { id: 2 kind: KIND_PROGRAM_ERROR step: 1 }"});
  Add(1, {"finding { id: 1 kind: KIND_OP_ERROR step: 2 "
          "damage { type: DEVICE_ASSERT } }"});
  EXPECT_THAT(Merge(), ElementsAre(1, 2));
}

TEST_F(MergeTest, ListsAnErrorBeforeTheLostConnectionThatItCaused) {
  Add(0, {"finding { id: 2 kind: KIND_OP_ERROR step: 1 "
          "failure { message: 'Connection closed by peer' } }"});
  Add(1, {"finding { id: 1 kind: KIND_PROGRAM_ERROR step: 2 }"});
  EXPECT_THAT(Merge(), ElementsAre(1, 2));
}

TEST_F(MergeTest, ListsAFaultBeforeTheBadInputsOfItsSiblings) {
  Add(0, {"finding { id: 3 kind: KIND_BAD_INPUT step: 0 }"});
  Add(0, {"finding { id: 2 kind: KIND_NAN step: 20 }"});
  Add(1, {"finding { id: 1 kind: KIND_BAD_INPUT step: 1 }"});
  EXPECT_THAT(Merge(), ElementsAre(1, 2, 3));
}

TEST_F(MergeTest, CountsRepeatsFromTheLastSummary) {
  Add(0, {"finding { id: 1 }", "finding { id: 2 step: 1 }",
          "summary { repeats { finding: 1 count: 2 } }",
          "summary { repeats { finding: 1 count: 70 } }"});
  ASSERT_THAT(Merge(), ElementsAre(1, 2));
  EXPECT_EQ(first().count, 70);
  EXPECT_EQ(run_.findings[1].count, 1);
}

TEST_F(MergeTest, FoldsReceiversIntoTheSendersOwnIncident) {
  Add(2, {kReceived, kReceived});
  Add(1, {"finding { id: 2 severity: SENT kind: KIND_NAN step: 5 }",
          "finding { id: 1 kind: KIND_NAN step: 5 damage { type: LOSS } }"});
  Add(0, {kReceived});
  ASSERT_THAT(Merge(), ElementsAre(1));
  EXPECT_EQ(first().trace->header().rank(), 1);
  EXPECT_EQ(first().finding.damage().type(), pb::Damage::LOSS);
  EXPECT_THAT(first().receiving_ranks, ElementsAre(0, 2));
}

TEST_F(MergeTest, TurnsTheClosestSentFindingIntoTheIncident) {
  Add(0, {kReceived});
  Add(1, {"finding { id: 1 severity: SENT kind: KIND_INF step: 2 }",
          "finding { id: 2 severity: SENT kind: KIND_NAN step: 4 }",
          "finding { id: 3 severity: SENT kind: KIND_INF step: 6 }"});
  Add(2, {kReceived});
  ASSERT_THAT(Merge(), ElementsAre(2));
  EXPECT_EQ(first().finding.severity(), pb::INCIDENT);
  EXPECT_EQ(first().finding.kind(), pb::KIND_NAN);
  EXPECT_EQ(first().finding.damage().name(), "w");
  EXPECT_THAT(first().receiving_ranks, ElementsAre(0, 2));
}

TEST_F(MergeTest, JudgesARepeatedSentFindingByItsLastStep) {
  Add(0, {kReceived});
  Add(1, {"finding { id: 1 severity: SENT step: 0 }",
          "finding { id: 2 severity: SENT step: 4 }",
          "summary { repeats { finding: 1 count: 2 last_step: 5 } }"});
  EXPECT_THAT(Merge(), ElementsAre(1));
}

TEST_F(MergeTest, LooksPastTheReceiversOwnSentFindings) {
  Add(0, {"finding { id: 2 severity: SENT step: 5 }", kReceived});
  Add(1, {"finding { id: 1 severity: SENT step: 4 }"});
  EXPECT_THAT(Merge(), ElementsAre(1));
}

TEST_F(MergeTest, FoldsTheFaultThatCameBackToItsSender) {
  Add(0, {kReceived});
  Add(1, {"finding { id: 1 severity: SENT step: 5 }", kReceived});
  ASSERT_THAT(Merge(), ElementsAre(1));
  EXPECT_THAT(first().receiving_ranks, ElementsAre(0));
}

TEST_F(MergeTest, KeepsAReceivedIncidentThatHasNoOrigin) {
  Add(0, {kReceived});
  Add(1, {"finding { id: 1 severity: SENT step: 6 }"});
  ASSERT_THAT(Merge(), ElementsAre(9));
  EXPECT_TRUE(first().finding.received());
}

TEST_F(MergeTest, NamesAWorkerAsTheLikelySourceOfBadInput) {
  Add(0, {"finding { id: 1 kind: KIND_BAD_INPUT }",
          "finding { severity: SENT site { op: 'own' } }"});
  Add(0, {"finding { severity: SENT time_ns: 1 site { op: 'aten::log' "
          "source { file: '/x/data.py' line: 8 } } }"});
  ASSERT_THAT(Merge(), ElementsAre(1));
  EXPECT_THAT(
      first().finding.notes(),
      ElementsAre(AllOf(HasSubstr("aten::log"), HasSubstr("data.py:8"))));
}

TEST_F(MergeTest, BlamesNoWorkerOfAnotherRankOrHost) {
  Add(0, {"finding { id: 1 kind: KIND_BAD_INPUT }"});
  Add(1, {"finding { severity: SENT }"});
  Add(0, {"finding { severity: SENT }"}, "b");
  ASSERT_THAT(Merge(), ElementsAre(1));
  EXPECT_THAT(first().finding.notes(), IsEmpty());
}

}  // namespace
}  // namespace nanhound
