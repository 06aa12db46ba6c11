find_package(Threads REQUIRED)
file(GLOB share_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER share_sources EXCLUDE REGEX "_test.cpp$")

function(add_share suffix)
  add_library(gpupath_share${suffix} SHARED ${share_sources})
  set_target_properties(gpupath_share${suffix} PROPERTIES
    CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(gpupath_share${suffix} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(gpupath_share${suffix} PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" "LINKER:-Bsymbolic")
endfunction()

set_source_files_properties(dlsym.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O2;-fno-sanitize=all")
add_share("")

if(NOT GPUPATH_TESTS)
  # It is loaded into every program, and must not choose the C++ library for them.
  include(CheckLinkerFlag)
  check_linker_flag(CXX -static-libstdc++ has_static_cxx_library)
  if(has_static_cxx_library)
    target_link_options(gpupath_share PRIVATE -static-libstdc++ -static-libgcc)
  endif()
  install(TARGETS gpupath_share LIBRARY DESTINATION gpupath/share/lib)
endif()
