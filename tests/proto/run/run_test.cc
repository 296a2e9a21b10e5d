#include "proto/run/run.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/io/trace_folder.h"
#include "tests/proto/trace_testing.h"

namespace nanhound {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using ::testing::StartsWith;

std::string Id(int run) {
  return absl::StrFormat("20300101T000000.%06dZ", run);
}

class RunTest : public FolderTest {
 protected:
  std::string Add(int run, const std::string& host, int pid, int rank = 0,
                  int world_size = 0) {
    std::string path =
        Path(absl::StrCat(Id(run), "-", host, "-", pid, ".trace"));
    WriteTrace(path,
               {absl::StrFormat("header { run_id: '%s' host: '%s' pid: %d "
                                "rank: %d world_size: %d }",
                                Id(run), host, pid, rank, world_size),
                "finding { id: 4 }"});
    return path;
  }

  static std::vector<int64_t> Pids(const absl::StatusOr<nanhound::Run>& run) {
    std::vector<int64_t> pids;
    for (const auto& trace : run.value().traces) {
      pids.push_back(trace->header().pid());
    }
    return pids;
  }
};

TEST_F(RunTest, AFolderStandsForItsLatestRunInOrderOfRank) {
  Add(1, "a", 10);
  Add(2, "a", 20, 1, 2);
  Add(2, "a", 21, 0, 2);
  WriteFile(Path("notes.txt"), "x");
  EXPECT_THAT(Pids(OpenRun({folder_})), ElementsAre(21, 20));
  EXPECT_THAT(Pids(OpenRunById(folder_, Id(1))), ElementsAre(10));
  EXPECT_THAT(Pids(OpenRunById(folder_, Id(3))), IsEmpty());
}

TEST_F(RunTest, TakesMissingRanksFromTheLatestRunsOfOtherHosts) {
  Add(1, "b", 10, 1, 4);  // Not b's latest.
  Add(2, "b", 20, 1, 4);
  Add(3, "c", 30, 2, 8);  // Another job's size.
  Add(4, "d", 40, 0, 4);  // A rank that is there.
  Add(5, "e", 50, 3, 4);
  Add(6, "a", 60, 2, 4);  // An earlier run of the same host.
  Add(7, "a", 70, 0, 4);
  EXPECT_THAT(Pids(OpenRun({folder_})), ElementsAre(70, 20, 50));
}

TEST_F(RunTest, LeavesOtherHostsOutOfARunThatIsNotDistributed) {
  Add(1, "b", 10, 1, 2);
  Add(2, "a", 20);
  EXPECT_THAT(Pids(OpenRun({folder_})), ElementsAre(20));
}

TEST_F(RunTest, MergesSeveralPathsAndCountsEachFileOnce) {
  const std::string old = Add(1, "b", 10, 1, 2);
  const std::string latest = Add(2, "a", 20);
  EXPECT_THAT(Pids(OpenRun({old, folder_, latest})), ElementsAre(20, 10));
}

TEST_F(RunTest, KnowsARenamedTraceByItsHeader) {
  std::filesystem::rename(Add(1, "a", 10), Path("zzz.trace"));
  EXPECT_THAT(Pids(OpenRun({folder_})), ElementsAre(10));
  WriteFile(Path("zzzz.trace"), "junk");
  Add(2, "a", 20);
  EXPECT_THAT(Pids(OpenRun({folder_})), ElementsAre(20));
}

TEST_F(RunTest, ListsUnreadableFilesAmongSeveralAsProblems) {
  Add(1, "a", 10);
  WriteFile(Add(1, "a", 11), "");
  std::filesystem::resize_file(Add(1, "a", 12), 150);
  ASSERT_EQ(mkfifo(Path(Id(1) + "-a-13.trace").c_str(), 0600), 0);
  EXPECT_THAT(OpenRun({folder_}).value().problems,
              ElementsAre(HasSubstr("is empty"), HasSubstr("not a regular"),
                          HasSubstr("is truncated")));
}

TEST_F(RunTest, FailsWithTheCauseIfNothingCanBeRead) {
  EXPECT_THAT(OpenRun({}).status(), FailsWith("no trace"));
  EXPECT_THAT(OpenRun({folder_}).status(), FailsWith("holds no trace"));
  EXPECT_THAT(OpenRun({Path("gone")}).status(), FailsWith("No such file"));
  WriteFile(Add(1, "a", 10), "junk");
  EXPECT_THAT(OpenRun({folder_}).status(), FailsWith("not a nanhound trace"));
}

TEST_F(RunTest, ANewRunIsTheLatestEvenIfTheClockWentBack) {
  WriteFile(Path("29991231T235959.999999Z-a-1.trace"), "");
  const std::string id = NewRunId(folder_);
  EXPECT_EQ(id, "30000101T000000.000000Z");
  WriteTrace(NewTracePath(folder_, id), {"header { pid: 5 }"});
  EXPECT_THAT(Pids(OpenRun({folder_})), ElementsAre(5));
}

TEST_F(RunTest, ANewTracePathIsNeverTaken) {
  const std::string id = NewRunId(folder_);
  const std::string first = NewTracePath(folder_, id);
  EXPECT_THAT(first, StartsWith(Path(id + "-")));
  EXPECT_THAT(first, EndsWith(absl::StrCat("-", getpid(), ".trace")));
  WriteTrace(first, {"header {}"});
  const std::string second = NewTracePath(folder_, id);
  EXPECT_THAT(second, EndsWith(absl::StrCat("-", getpid(), "-1.trace")));
  WriteTrace(second, {"header {}"});
  EXPECT_THAT(Pids(OpenRunById(folder_, id)), SizeIs(2));
}

TEST_F(RunTest, PicksAFindingByNumber) {
  EXPECT_THAT(PickFinding({}, 0).status(), FailsWith("no findings"));
  Add(1, "a", 10);
  const nanhound::Run run = OpenRun({folder_}).value();
  EXPECT_EQ(ReplayResultPath(*PickFinding(run, 0).value()),
            Path(Id(1) + "-a-10.replay-4.json"));
  EXPECT_THAT(PickFinding(run, 1).status(), FailsWith("no finding 1"));
  EXPECT_THAT(PickFinding(run, -1).status(), FailsWith("no finding -1"));
}

}  // namespace
}  // namespace nanhound
