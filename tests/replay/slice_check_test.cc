#include "replay/slice_check.h"

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"
#include "proto/slice.h"

namespace nanhound::replay {
namespace {

using ::testing::HasSubstr;

class SliceCheckTest : public testing::Test {
 protected:
  SliceCheckTest() {
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(
        R"pb(
          storages { bytes: 12 }
          storages { bytes: 4 }
          ops {
            site { op: "aten::sum" }
            arguments {
              tensor {
                dtype: "float16"
                sizes: [ 2, 3 ]
                strides: [ 3, 1 ]
                blob: 1
              }
            }
            outputs { tensor { dtype: "float32" storage: 1 } }
          }
          sinks {}
        )pb",
        &slice_));
  }

  pb::Op& op() { return *slice_.mutable_ops(0); }
  pb::Tensor& tensor() { return *op().mutable_arguments(0)->mutable_tensor(); }

  absl::StatusOr<SliceLayout> Check() {
    return CheckSlice(slice_, [](uint64_t blob) -> absl::StatusOr<uint64_t> {
      if (blob == 1) return 12;
      return absl::NotFoundError("no such blob");
    });
  }
  std::string Problem() { return absl::StrCat(Check().status().message()); }

  pb::Slice slice_;
};

TEST_F(SliceCheckTest, ATensorMayFillItsStorage) { EXPECT_EQ(Problem(), ""); }

TEST_F(SliceCheckTest, ATensorMayNotReachPastItsStorage) {
  tensor().set_offset(1);
  EXPECT_THAT(Problem(), HasSubstr("reaches past"));
}

TEST_F(SliceCheckTest, AnEmptyTensorNeedsNoRoom) {
  tensor().set_sizes(0, 0);
  tensor().set_offset(1000);
  tensor().clear_blob();
  EXPECT_EQ(Problem(), "");
}

TEST_F(SliceCheckTest, AReachThatWrapsAroundIsRefused) {
  tensor().clear_blob();
  tensor().set_sizes(0, (int64_t{1} << 24) + 1);
  tensor().set_strides(0, int64_t{1} << 40);
  EXPECT_THAT(Problem(), HasSubstr("reaches past"));
}

TEST_F(SliceCheckTest, NegativeAndHugeGeometryIsRefused) {
  const pb::Tensor valid = tensor();
  for (const int64_t value : {int64_t{-1}, INT64_MIN, INT64_MAX}) {
    (tensor() = valid).set_sizes(0, value);
    EXPECT_THAT(Problem(), HasSubstr("negative or huge"));
    (tensor() = valid).set_strides(0, value);
    EXPECT_THAT(Problem(), HasSubstr("negative or huge"));
    (tensor() = valid).set_offset(value);
    EXPECT_THAT(Problem(), HasSubstr("negative or huge"));
  }
}

TEST_F(SliceCheckTest, ABroadcastCannotHideEndlessElements) {
  tensor().add_sizes(kMaxElements);
  tensor().add_strides(0);
  EXPECT_THAT(Problem(), HasSubstr("elements"));
}

TEST_F(SliceCheckTest, ABlobHoldsABroadcastDimensionOnce) {
  tensor().add_sizes(1000);
  tensor().add_strides(0);
  EXPECT_EQ(Problem(), "");
}

TEST_F(SliceCheckTest, SizesAndStridesComeInPairs) {
  tensor().add_sizes(1);
  EXPECT_THAT(Problem(), HasSubstr("3 sizes but 2 strides"));
}

TEST_F(SliceCheckTest, TooManyDimensionsAreRefused) {
  tensor().mutable_sizes()->Resize(kMaxDimensions + 1, 1);
  tensor().mutable_strides()->Resize(kMaxDimensions + 1, 1);
  EXPECT_THAT(Problem(), HasSubstr("dimensions"));
}

TEST_F(SliceCheckTest, AnUnknownDtypeIsNamedPrintably) {
  tensor().set_dtype("q\x1b");
  EXPECT_THAT(Problem(), testing::AllOf(HasSubstr("no dtype"),
                                        testing::Not(HasSubstr("\x1b"))));
}

TEST_F(SliceCheckTest, ARealTensorCannotBeConjugate) {
  tensor().set_conjugate(true);
  EXPECT_THAT(Problem(), HasSubstr("conjugate"));
}

TEST_F(SliceCheckTest, AStorageMustExistAndHaveASaneSize) {
  slice_.mutable_storages(0)->set_bytes(UINT64_MAX);
  EXPECT_THAT(Problem(), HasSubstr("a storage has over"));
  tensor().set_storage(2);
  EXPECT_THAT(Problem(), HasSubstr("no storage 2"));
}

TEST_F(SliceCheckTest, ABlobMustExistAndFitItsTensor) {
  tensor().set_sizes(0, 1);
  EXPECT_THAT(Problem(), HasSubstr("6 bytes has 12 bytes saved"));
  tensor().set_blob(2);
  EXPECT_THAT(Problem(), HasSubstr("no such blob"));
}

TEST_F(SliceCheckTest, LoadsOutputsAndNestedListsAreCheckedToo) {
  const pb::Op valid = op();
  (op() = valid).add_loads();
  EXPECT_THAT(Problem(), HasSubstr("no dtype"));
  (op() = valid).add_outputs();
  EXPECT_THAT(Problem(), HasSubstr("no dtype"));
  (op() = valid)
      .add_arguments()
      ->mutable_list()
      ->add_items()
      ->mutable_list()
      ->add_items()
      ->mutable_tensor();
  EXPECT_THAT(Problem(), HasSubstr("no dtype"));
}

TEST_F(SliceCheckTest, AnInPlaceOutputMustBeAnArgument) {
  op().mutable_outputs(0)->set_in_place(true);
  op().mutable_outputs(0)->set_index(1);
  EXPECT_THAT(Problem(), HasSubstr("writes tensor 1 of 1"));
}

TEST_F(SliceCheckTest, TheOriginAndTheSinksMustExist) {
  slice_.mutable_sinks(0)->set_output(1);
  EXPECT_THAT(Problem(), HasSubstr("output 1 of op 0"));
  slice_.mutable_sinks(0)->set_op(UINT32_MAX);
  EXPECT_THAT(Problem(), HasSubstr("of op 4294967295"));
  slice_.set_origin(1);
  EXPECT_THAT(Problem(), HasSubstr("origin is op 1 of 1"));
}

TEST_F(SliceCheckTest, TooManyOpsOrSinksAreRefused) {
  for (int i = 0; i < kMaxSinks; ++i) slice_.add_sinks();
  EXPECT_THAT(Problem(), HasSubstr("over 1000 sinks"));
  for (int i = 0; i < kMaxOpsOfSlice; ++i) slice_.add_ops();
  EXPECT_THAT(Problem(), HasSubstr("over 100000 ops"));
}

TEST_F(SliceCheckTest, OpsThatTouchFilesOrProcessesAreRefused) {
  for (const char* name :
       {"aten::from_file", "image::write_file", "c10d::send"}) {
    op().mutable_site()->set_op(name);
    EXPECT_TRUE(absl::IsPermissionDenied(Check().status())) << name;
  }
}

TEST_F(SliceCheckTest, OnlyTheUsedPartOfAStorageCounts) {
  slice_.mutable_storages(0)->set_bytes(int64_t{1} << 39);
  tensor().set_offset(int64_t{1} << 37);
  EXPECT_EQ(Check().value().peak_bytes, 32);
}

}  // namespace
}  // namespace nanhound::replay
